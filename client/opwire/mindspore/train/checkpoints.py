"""Saves and loads checkpoints, in MindSpore's `.ckpt` format and in safetensors."""

import logging
import os
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import msgspec
import numpy as np

from opwire.array_api.arguments import require_choice
from opwire.files import safetensors_file
from opwire.files.atomic import replacing
from opwire.mindspore import release
from opwire.mindspore.nn.cell import Cell
from opwire.mindspore.parameters import Parameter, load_all
from opwire.mindspore.tensors import Tensor
from opwire.mindspore.train import ckpt_format
from opwire.wire.pieces import Array

__all__ = ["load_checkpoint", "load_param_into_net", "save_checkpoint"]

_log = logging.getLogger(__name__)
_FORMATS = ("ckpt", "safetensors")
# By id, the last parameter of each file that may be cut short after it.
_open_ends: WeakValueDictionary[int, Parameter] = WeakValueDictionary()


def _path(name: str | os.PathLike[str], format: str, key: object) -> Path:
    """The file's name, which ends in that of its format."""
    require_choice("format", format, _FORMATS)
    if key is not None:
        raise NotImplementedError("opwire does not offer encrypted checkpoints")
    path = Path(name)
    return path if path.suffix in (f".{format}", ".safetensors") else Path(f"{path}.{format}")


def _named(save_obj: Any) -> list[tuple[str, Any]]:
    if isinstance(save_obj, Cell):
        save_obj.check_names_and_refresh_name()
        return list(save_obj.parameters_dict().items())
    if isinstance(save_obj, Mapping):
        return list(save_obj.items())
    if isinstance(save_obj, list | tuple):
        return [(x["name"], x["data"]) if isinstance(x, dict) else (x.name, x) for x in save_obj]
    raise TypeError(
        f"save_checkpoint: save_obj is a {type(save_obj).__name__}; expected a Cell, list or dict"
    )


def _stored(value: Any) -> Array | str:
    if isinstance(value, str):
        return value
    return np.asarray((value if isinstance(value, Tensor) else Tensor(value)).asnumpy(), order="C")


def _checksum(arrays: Mapping[str, Array]) -> str:
    total = 0
    for name in sorted(arrays):
        x = arrays[name]
        # MindSpore sums `bytes(x)`, which for an integer of shape () is that many zeros.
        is_count = not x.ndim and x.dtype.kind in "iu" and 0 <= x < 2**30
        content = bytes(int(x)) if is_count else x.tobytes()
        total = zlib.crc32(content, zlib.crc32(name.encode(), total))
    return str(total)


def save_checkpoint(
    save_obj: Any,
    ckpt_file_name: str | os.PathLike[str],
    integrated_save: bool = True,
    async_save: bool | str = False,
    append_dict: Mapping[str, Any] | None = None,
    enc_key: bytes | None = None,
    enc_mode: str = "AES-GCM",
    choice_func: Callable[[str], bool] | None = None,
    crc_check: bool = False,
    format: str = "ckpt",
) -> None:
    """The file is replaced whole or not at all, and is complete when this returns."""
    path, values = _path(ckpt_file_name, format, enc_key), dict[str, Any]()
    for name, value in _named(save_obj):
        if (choice_func is None or choice_func(name)) and values.setdefault(
            name, value
        ) is not value:
            raise ValueError(f"save_checkpoint: two tensors are named {name}")
    values.update(append_dict or {})
    with replacing(path) as draft:
        if path.suffix == ".ckpt":
            with draft.open("wb") as file:
                ckpt_format.write(file, list(values), map(_stored, values.values()), crc_check)
            return
        arrays = {
            name: x for name, value in values.items() if not isinstance(x := _stored(value), str)
        }
        if texts := values.keys() - arrays.keys():
            raise TypeError(f"save_checkpoint: {min(texts)} is text, which only .ckpt files hold")
        checksum = {"crc_num": _checksum(arrays)} if crc_check else {}
        safetensors_file.write(draft, arrays, {"format": "ms", **checksum})


def _read(path: Path, crc_check: bool) -> tuple[Mapping[str, Array | str], bool]:
    """The file's values, and whether they are sure to be all that were saved."""
    if path.suffix != ".safetensors":
        content = path.read_bytes()
        return ckpt_format.read(content, crc_check), ckpt_format.shows_its_end(content)
    with path.open("rb") as file:
        reader = safetensors_file.Reader(file)
        arrays = {name: reader.read(name) for name in reader.sizes}
    if crc_check and "crc_num" not in reader.metadata:
        raise ValueError("it was saved without a checksum")
    if crc_check and reader.metadata["crc_num"] != _checksum(arrays):
        raise ValueError("its checksum does not match")
    return arrays, True


def _prefixes(given: Any) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given or ())


def load_checkpoint(
    ckpt_file_name: str | os.PathLike[str],
    net: Cell | None = None,
    strict_load: bool = False,
    filter_prefix: Any = None,
    dec_key: bytes | None = None,
    dec_mode: str = "AES-GCM",
    specify_prefix: Any = None,
    choice_func: Callable[[str], bool] | None = None,
    crc_check: bool = False,
    *,
    format: str = "ckpt",
) -> dict[str, Any]:
    """The file's parameters by name. Given `net`, they are also loaded into it."""
    path = _path(ckpt_file_name, format, dec_key)
    if not path.is_file():
        raise ValueError(f"load_checkpoint: there is no file {path}")
    try:
        stored, is_whole = _read(path, crc_check)
    except (ValueError, msgspec.DecodeError) as error:
        raise ValueError(f"load_checkpoint: cannot load {path}: {error}") from None
    found = {
        name: value if isinstance(value, str) else Parameter(value, name)
        for name, value in stored.items()
        if name.startswith(_prefixes(specify_prefix) or "")
        and not name.startswith(_prefixes(filter_prefix))
        and (choice_func is None or choice_func(name))
    }
    if not is_whole and stored and isinstance(last := found.get(list(stored)[-1]), Parameter):
        _open_ends[id(last)] = last
    if net is not None:
        load_param_into_net(net, found, strict_load)
    return found


def _keys_for(names: list[str], keys: Mapping[str, Any], strict: bool) -> dict[str, str]:
    """Each name's key. Unless `strict`, that may be the name after a prefix such as "network."."""
    found = {name: name for name in names if name in keys}
    for name in () if strict else names:
        if name not in found:
            taken = set(found.values())
            endings = (x for x in keys if x.endswith(f".{name}") and x not in taken)
            for prefix in (key.removesuffix(name) for key in endings):
                # A second value for a parameter that has one is other state, such as "moments.".
                if not any(prefix + x in keys and prefix + x != key for x, key in found.items()):
                    found = {x: prefix + x for x in names if prefix + x in keys} | found
                    break
    return found


def _check_end(names: list[str], values: Mapping[str, Any]) -> None:
    """Look for a file that stops part of the way through the network's parameters, `names`.

    One that was saved from a smaller network has the same bytes, so mostly this can only warn.
    """
    count = len(values)
    if not 0 < count < len(names) or list(values) != names[:count]:
        return
    last, lacking = names[count - 1 : count + 1]
    if id(values[last]) not in _open_ends:
        return
    # A batch normalisation always has all its parameters, and its mean comes first.
    if "".join(lacking.rpartition(".")[:2]) + "moving_mean" in values:
        raise ValueError(f"the checkpoint is cut short at {lacking}, in the middle of a layer")
    _log.warning("The checkpoint ends before %s. Its file may be cut short.", lacking)


class _LeftOver(tuple[list[str], ...]):
    def __bool__(self) -> bool:
        """A program for 1.8 asks this to learn whether any parameter was not loaded."""
        difference = "load_param_into_net returns a list in 1.8, and a pair of lists in 2"
        return release.choose(difference, True, True)


def load_param_into_net(
    net: Cell, parameter_dict: Mapping[str, Any], strict_load: bool = False
) -> Any:
    """The names that the checkpoint lacks and, in release 2, those that the network lacks.

    If any shape or dtype does not fit, no parameter changes.
    """
    net.check_names_and_refresh_name()
    parameters = list(net.get_parameters())
    keys = _keys_for([x.name for x in parameters], parameter_dict, strict_load)
    updates = [(x.name, x, parameter_dict[keys[x.name]]) for x in parameters if x.name in keys]
    _check_end([x.name for x in parameters], {name: value for name, _, value in updates})
    load_all(updates, strict_load)
    not_loaded, used = [x.name for x in parameters if x.name not in keys], set(keys.values())
    if not_loaded:
        _log.warning("The checkpoint has no values for these parameters: %s", not_loaded)
    unused = [key for key in parameter_dict if key not in used]
    return not_loaded if release.is_old() else _LeftOver((not_loaded, unused))
