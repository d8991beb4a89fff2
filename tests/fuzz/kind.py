"""What the fuzzer needs to know about a kind of file. `KINDS` in `__main__` lists them."""

import functools
import multiprocessing
import resource
import warnings
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor

from tests.fuzz.damage import damage_bytes

VARIANTS = 12  # of each family that is made at random


def _start_helper():
    warnings.simplefilter("ignore")
    _, most = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (most, most))


@functools.cache
def _helper():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start_helper)


def in_helper(function, *arguments):
    """PyTorch and JAX export in another process. Here they would use up the cases' memory."""
    return _helper().submit(function, *arguments).result()


class Kind:
    """`share` is the kind's weight in the draw for each case.

    `originals()` yields pairs of a family's name and a function that makes one sound file. Each
    family, such as one operator's, gets an equal share of cases. A file is made when first drawn.
    """

    def __init__(self, name, share, originals):
        self.name, self.share, self.originals = name, share, originals

    @functools.cached_property
    def families(self):
        found = defaultdict(list)
        for name, make in self.originals():
            found[name].append(functools.cache(make))
        return dict(found)

    def damage(self, original, rng):
        """A damaged copy, which depends on `original` and `rng` alone."""
        raise NotImplementedError

    def use(self, damaged):
        """Does what a user would do with the file. It must return or raise a SamebitsError."""
        raise NotImplementedError

    def save(self, damaged, path):
        path.write_bytes(damaged)


class ModelKind(Kind):
    """A format of models. The campaign itself runs and compiles these, in place of `use`."""

    def __init__(self, name, share, originals, editor):
        super().__init__(name, share, originals)
        self.editor = editor

    def damage(self, original, rng):
        if rng.random() < 0.85:
            return self.editor.damage(original, rng)
        for _ in range(rng.choice([1, 1, 2, 4])):
            original = damage_bytes(original, rng)
        return original
