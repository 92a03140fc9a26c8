"""The headers and the C that are written from the tables."""

import hashlib
import textwrap
from collections import defaultdict
from pathlib import Path

from opwire.aclnn import constants
from opwire.aclnn.descriptors import DTYPES
from opwire.aclnn.table import OPERATORS, Kind, Operator
from opwire.aclnn.toolkit.runtime_calls import RUNTIME_CALLS, RuntimeCall

SHIM = Path(__file__).with_name("shim")
# In a request, these stand where a runtime call has its place in the table.
FIRST_PHASE, SECOND_PHASE = -1, -2

# Each enumeration's constants, by how their names begin. The first that matches counts.
_ENUMERATIONS = {
    "aclFormat": ("ACL_FORMAT_",),
    "aclrtMemMallocPolicy": ("ACL_MEM_MALLOC_", "ACL_MEM_TYPE_"),
    "aclrtMemcpyKind": ("ACL_MEMCPY_",),
    "aclrtMemAttr": ("ACL_DDR_", "ACL_HBM_"),
    "aclrtMemLocationType": ("ACL_MEM_LOCATION_",),
    "aclrtMemAllocationType": ("ACL_MEM_ALLOCATION_",),
    "aclrtMemHandleType": ("ACL_MEM_HANDLE_",),
    "aclrtMemGranularityOptions": ("ACL_RT_MEM_ALLOC_",),
    "aclrtEventRecordedStatus": ("ACL_EVENT_RECORDED_",),
    "aclrtRunMode": ("ACL_DEVICE", "ACL_HOST"),
    "aclmdlRICaptureMode": ("ACL_MODEL_RI_",),
    "aclDataType": ("ACL_",),
}
# Statuses and flags, which belong to no enumeration.
_MACROS = (
    "ACLNN_", "ACL_SUCCESS", "ACL_ERROR_", "ACL_STREAM_", "ACL_EVENT_SYNC", "ACL_EVENT_CAPTURE_",
    "ACL_EVENT_TIME_",
)  # fmt: skip
# ggml includes these, and calls nothing in them.
_EMPTY_HEADERS = ("grouped_matmul_v3", "recurrent_gated_delta_rule", "scatter")
_PUTTERS = {
    Kind.TENSOR: "opw_put_tensor",
    Kind.TENSORS: "opw_put_tensor_list",
    Kind.SCALAR: "opw_put_scalar",
    Kind.INTS: "opw_put_int_array",
    Kind.TEXT: "opw_put_text",
    Kind.DOUBLE: "opw_put_double",
}
_LAUNCH_PARAMETERS = (
    "void *workspace, uint64_t workspaceSize, aclOpExecutor *executor, aclrtStream stream"
)


def _header(path: str, include: str, declarations: list[str]) -> str:
    guard = "OPWIRE_" + "".join(x if x.isalnum() else "_" for x in path).upper()
    return "\n".join([
        "/* Written by `opwire toolkit`. */",
        f"#ifndef {guard}\n#define {guard}\n",
        f"#include {include}\n",
        '#ifdef __cplusplus\nextern "C" {\n#endif\n',
        *declarations,
        "\n#ifdef __cplusplus\n}\n#endif\n#endif\n",
    ])  # fmt: skip


def _constants() -> list[str]:
    left = {name: value for name, value in vars(constants).items() if name.startswith("ACL")}

    def taken(prefixes: tuple[str, ...]) -> list[tuple[str, int]]:
        return [(name, left.pop(name)) for name in list(left) if name.startswith(prefixes)]

    lines = [f"#define {name} {value}" for name, value in taken(_MACROS)]
    for enumeration, prefixes in _ENUMERATIONS.items():
        members = ",\n".join(f"    {name} = {value}" for name, value in taken(prefixes))
        lines.append(f"\ntypedef enum {enumeration} {{\n{members}\n}} {enumeration};")
    return lines


def _runtime_prototype(call: RuntimeCall) -> str:
    return f"aclError {call.name}({', '.join(x.type + x.name for x in call.parameters) or 'void'})"


def _runtime_function(number: int, call: RuntimeCall) -> str:
    checks, words = [], [str(number)]
    stores: list[str] = []
    for kind, name, is_output in call.parameters:
        names_a_device = "aclrtPhysicalMemProp" in kind
        if is_output or names_a_device:
            refusal = f'opw_refuse(ACL_ERROR_INVALID_PARAM, __func__, "{name} is null")'
            checks.append(f"if (!{name}) return {refusal};")
        if not is_output:
            words.append(f"{name}->location.id" if names_a_device else f"(int64_t){name}")
            continue
        value = f"reply.values[{len(stores)}].{'real' if kind == 'float *' else 'integer'}"
        stores.append(f"if (!code) *{name} = ({kind.removesuffix('*').strip()}){value};")
    return _function(
        _runtime_prototype(call),
        *checks,
        f"int64_t words[] = {{0, {', '.join(words)}}};",
        "opw_reply reply;",
        "aclError code = opw_ask(__func__, words, sizeof words / sizeof *words, &reply);",
        *stores,
        "return code;",
    )


def _prototypes(operator: Operator) -> tuple[str, str]:
    own = [x.kind.value + x.name for x in operator.parameters]
    parameters = ",\n    ".join([*own, "uint64_t *workspaceSize", "aclOpExecutor **executor"])
    return (
        f"aclnnStatus {operator.name}GetWorkspaceSize(\n    {parameters})",
        f"aclnnStatus {operator.name}(\n    {_LAUNCH_PARAMETERS})",
    )


def _operator_functions(number: int, operator: Operator) -> str:
    first, second = _prototypes(operator)
    return _function(
        first,
        "opw_words request;",
        f"opw_begin_first_phase(&request, {number});",
        *(f"{_PUTTERS.get(x.kind, 'opw_put')}(&request, {x.name});" for x in operator.parameters),
        "return opw_first_phase(__func__, &request, workspaceSize, executor);",
    ) + _function(
        second,
        f"return opw_second_phase(__func__, {number}, workspace, workspaceSize, executor, stream);",
    )


def _function(prototype: str, *statements: str) -> str:
    return f"{prototype} {{\n" + "".join(f"    {line}\n" for line in statements) + "}\n"


def headers() -> dict[str, str]:
    """Those that are not in shim/include, by their paths below include/."""
    declared: dict[str, list[str]] = defaultdict(list)
    for operator in OPERATORS.values():
        comment = textwrap.fill(" ".join(operator.summary.split()), 94, subsequent_indent="   ")
        declared[operator.header] += [f"/* {comment} */", *(f"{x};" for x in _prototypes(operator))]
    for name in _EMPTY_HEADERS:
        declared.setdefault(name, ["/* opwire has none of this header's operators. */"])
    public = [x for x in RUNTIME_CALLS if x.name.startswith("acl")]
    parts = {
        "acl/acl_constants.h": ("<stdint.h>", _constants()),
        "acl/acl_rt.h": ('"acl_base.h"', [f"{_runtime_prototype(x)};" for x in public]),
        **{
            f"aclnnop/aclnn_{name}.h": ('"../aclnn/aclnn_base.h"', x)
            for name, x in declared.items()
        },
    }
    return {path: _header(path, *part) for path, part in parts.items()}


def functions() -> str:
    """The C of every function in the two tables."""
    sizes = [f"case {number}: return {dtype.itemsize};" for number, dtype in DTYPES.items()]
    switch = ["switch (type) {", *sizes, "default: return 0;", "}"]
    return "\n".join([
        '#include "shim.h"',
        *sorted({f'#include "aclnnop/aclnn_{x.header}.h"' for x in OPERATORS.values()}),
        _function("size_t aclDataTypeSize(aclDataType type)", *switch),
        *(_runtime_function(*each) for each in enumerate(RUNTIME_CALLS)),
        *(_operator_functions(*each) for each in enumerate(OPERATORS.values())),
    ])  # fmt: skip


def fingerprint() -> str:
    """It changes with anything that the library and the Python process have to agree on."""
    digest = hashlib.sha256(functions().encode())
    for path in sorted(SHIM.glob("*.[ch]")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]
