"""Building a library's sources with the system's compilers, as a user of another toolchain does."""

import re
import shutil

import pytest

from samebits.codegen.cpu.isa import ISAS
from samebits.tools.compile.package import write_files
from samebits.tools.compile.sources import library_sources
from tests.tools.compile.machines import execute

STRICT = "-Wall", "-Wextra", "-Wpedantic", "-Wshadow", "-Werror"
MEMORY_SANITIZERS = "-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"


def tool(name):
    return shutil.which(name) or pytest.skip(f"{name} is not installed")


def declared_functions(folder):
    public = "".join(path.read_text() for path in folder.glob("include/**/*.h"))
    return set(re.findall(r"^(?:SAMEBITS_API|TFL_CAPI_EXPORT) [^(]*?(\w+)\(", public, re.MULTILINE))


def write_sources(models, platform, folder):
    write_files(library_sources(models, platform, "models").files, folder)
    return folder


def compile_sources(compiler, folder, work, *flags):
    """The objects for every instruction set in `folder`."""
    isas = [path.name for path in (folder / "src").iterdir() if path.is_dir()]
    common = tool(compiler), "-std=c99", *STRICT, *flags, f"-I{folder}/include", f"-I{folder}/src"
    for isa in ["", *isas]:
        (work / isa).mkdir(exist_ok=True)
        own = ISAS[isa].gcc_flags.split() if isa else [f"-DSB_WITH_{x.upper()}" for x in isas]
        execute(*common, *own, "-c", *(folder / "src" / isa).glob("*.c"), cwd=work / isa)
    return list(work.rglob("*.o"))
