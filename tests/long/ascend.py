"""Runs Ascend's own tests on opwire, from checkouts of Ascend/op-plugin and Ascend/pytorch.

    python -m tests.long.ascend OP_PLUGIN PYTORCH
    python -m tests.long.ascend OP_PLUGIN PYTORCH 'test/test_custom_ops/test_npu_moe_*' --lift-skips

It needs Linux, and the packages expecttest, hypothesis and einops. Each file runs in a fork with
limits on its time and memory. If a test ends the fork, another goes on from the next test.
"""

import argparse
import importlib.util
import json
import multiprocessing
import os
import re
import resource
import signal
import sys
import tempfile
import traceback
import types
import unittest
from collections import Counter
from pathlib import Path

FOLDERS = ("test/test_base_ops/*", "test/test_custom_ops/*", "test/custom_ops/*")
# The version of the vendor's toolkit that the tests are told is installed.
TOOLKIT = "9.0.0"
# The reasons for skipping a test that name a card or a toolkit.
FOR_NOW = r"(?i)cann|ascend9|950|version"
PASSED, SKIPPED = "passed", "skipped by the vendor"


def _numbers(version):
    return [int(part) for part in re.findall(r"\d+", version)]


def _lend_test_modules(pytorch, lift_skips):
    """Give opwire's torch_npu the modules that the tests import from the vendor's."""
    import torch  # noqa: PLC0415
    import torch._dynamo  # noqa: PLC0415
    import torch_npu  # noqa: PLC0415

    def package(name, **members):
        if name not in sys.modules:
            sys.modules[name] = types.ModuleType(name)
            setattr(
                sys.modules[name.rpartition(".")[0]], name.rpartition(".")[2], sys.modules[name]
            )
        vars(sys.modules[name]).update(members)
        return sys.modules[name]

    if hasattr(torch_npu, "utils"):
        importlib.import_module("torch_npu.utils")
    for module in (package("torch_npu.utils"), torch.npu.utils):
        module.get_cann_version = lambda module="CANN": TOOLKIT
        module._is_gte_cann_version = lambda x, module="CANN": _numbers(TOOLKIT) >= _numbers(x)
    package("torch_npu.utils._path_manager", PathManager=None)
    # The vendor's `testing/__init__.py` needs its compiled code, so that file is passed over.
    package("torch_npu.testing", __path__=[])
    for name in ("common_utils", "testcase", "decorator", "common_distributed"):
        module, path = (
            package(f"torch_npu.testing.{name}"),
            pytorch / f"torch_npu/testing/{name}.py",
        )
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
        if lift_skips and name == "common_utils":
            module.SupportedDevices = module.SkipIfNotGteCANNVersion = lambda *_, **__: lambda f: f
    if lift_skips:
        skip = unittest.skip
        unittest.skip = lambda why: (lambda f: f) if re.search(FOR_NOW, str(why)) else skip(why)
    torch.set_num_threads(1)
    torch.ones(1).npu().item()


def _tests_in(path):
    sys.argv, sys.path[0] = [str(path)], str(path.parent)
    module = importlib.import_module(path.stem)
    return [
        test for suite in unittest.defaultTestLoader.loadTestsFromModule(module) for test in suite
    ]


def _outcome(test):
    importlib.import_module("numpy").random.seed(0)  # the vendor seeds only the other generators
    result = unittest.TestSuite([test]).run(unittest.TestResult())
    for outcome, found in (
        ("raised", result.errors),
        ("failed", result.failures),
        (SKIPPED, result.skipped + result.expectedFailures),
    ):
        if found:
            return outcome, found[0][1][-3000:]
    return PASSED, ""


def _work(path, done, options, pipe):
    """Send each test's name before it runs, and its name, outcome and detail afterwards."""
    resource.setrlimit(resource.RLIMIT_DATA, (int(options.gib * 2**30),) * 2)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    signal.setitimer(signal.ITIMER_PROF, options.seconds)
    try:
        tests = _tests_in(path)
    except BaseException as error:
        # Each of the file's tests counts, or an import that fails would raise the pass rate.
        outcome = SKIPPED if isinstance(error, unittest.SkipTest) else "not imported"
        for number, name in enumerate(re.findall(r"(?m)^ +def (test\w*)", path.read_text("utf-8"))):
            pipe.send((f"{number}.{name}", outcome, traceback.format_exc()[-3000:]))
        tests = []
    for test in tests:
        name = test.id().partition(".")[2]
        if name not in done and re.search(options.k, name):
            pipe.send((name, "over its time or memory", ""))
            signal.setitimer(signal.ITIMER_PROF, options.seconds)
            signal.alarm(10 * options.seconds)
            pipe.send((name, *_outcome(test)))
    pipe.send(None)
    os._exit(0)  # the vendor's exit hooks write files


def run_file(path, options):
    """Each test's outcome and detail."""
    done, forking = {}, multiprocessing.get_context("fork")
    while True:
        before, (reader, writer) = len(done), forking.Pipe(duplex=False)
        worker = forking.Process(target=_work, args=(path, done, options, writer))
        worker.start()
        writer.close()
        try:
            while message := reader.recv():
                done[message[0]] = message[1:]
            return done
        except EOFError:
            if len(done) == before:
                return done | {"(import)": ("not imported", "it ended the process")}
        finally:
            worker.kill()
            worker.join()


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("op_plugin", type=lambda x: Path(x).resolve())
    parser.add_argument("pytorch", type=lambda x: Path(x).resolve())
    parser.add_argument("patterns", nargs="*", default=FOLDERS, help="files in either checkout")
    parser.add_argument("-k", default="", help="only the tests whose names match this")
    parser.add_argument(
        "--lift-skips", action="store_true", help="also run tests for other cards and toolkits"
    )
    parser.add_argument("--seconds", type=int, default=30, help="CPU time for each test")
    parser.add_argument("--gib", type=float, default=4, help="memory for each file")
    parser.add_argument(
        "--report", type=lambda x: Path(x).resolve(), help="a JSON file for the details"
    )
    options = parser.parse_intermixed_args()
    if not importlib.util.find_spec("torch_npu"):
        os.execv(sys.executable, [sys.executable, "-m", "opwire", "run", __file__, *sys.argv[1:]])
    # An operator that the device lacks is a failure here, and does not run on the CPU.
    os.environ.update(OPWIRE_URL="embedded", TORCH_NPU_FALLBACK_CPU_DISABLE="1")
    _lend_test_modules(options.pytorch, options.lift_skips)
    report, totals = {}, Counter()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for pattern in options.patterns:
            for root in (options.op_plugin, options.pytorch):
                for path in sorted(x for x in root.glob(pattern) if x.match("test_*.py")):
                    name = str(path.relative_to(root))
                    report[name] = run_file(path, options)
                    totals += (counts := Counter(outcome for outcome, _ in report[name].values()))
                    print(name, dict(counts), flush=True)
                    if options.report:
                        options.report.write_text(json.dumps(report))
    counted = totals.total() - totals[SKIPPED]
    print(f"{totals[PASSED]} of {counted} passed:", dict(totals))


if __name__ == "__main__":
    main()
