"""Arm's verdict on a test's outputs. A test is a directory with a `desc.json`."""

import json
import subprocess
import tempfile

import numpy as np

from samebits.runners.tosa_tools import tool

DTYPES = {"BOOL": "?", "INT4": "i1", "INT8": "i1", "INT16": "i2", "INT32": "i4", "INT48": "i8"}
DTYPES |= {"FP16": "f2", "FP32": "f4"}


def describe(test):
    return json.loads((test / "desc.json").read_text())


def write_expected(test):
    """The reference model's results in float64, and the error bounds that go with them."""
    (test / "expected").mkdir(exist_ok=True)
    command = [tool("tosa_reference_model"), f"--test_desc={test}/desc.json", "--precise_mode=1"]
    command += [f"--output_dir={test}/expected", "--tosa_level=EIGHTK"]
    subprocess.run(command, capture_output=True, check=True)


def conforms(test, outputs):
    """Whether `outputs`, by name, are within the specification's bounds."""
    desc = describe(test)
    if set(outputs) != set(desc["ofm_name"]):
        return False
    for name, file in zip(desc["ofm_name"], desc["ofm_file"]):
        rule, found = desc["meta"]["compliance"]["tensors"][name], outputs[name]
        if found.dtype != DTYPES[rule["data_type"]] or list(found.shape) != rule["shape"]:
            return False
        with tempfile.TemporaryDirectory() as scratch:
            np.save(f"{scratch}/found.npy", found.copy(order="C"))
            command = [tool("tosa_verify"), f"--test_desc={test}/desc.json", f"--ofm_name={name}"]
            command += [f"--imp_result_file={scratch}/found.npy"]
            command += [f"--ref_result_file={test}/expected/{file}"]
            if desc["test_requirements"]["bounds_file_required"]:
                command += [f"--bnd_result_file={test}/expected/bounds_{file}"]
            done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode == 2:
            return False
        if done.returncode:
            raise RuntimeError(f"tosa_verify failed on {test}: {done.stderr}")
    return True
