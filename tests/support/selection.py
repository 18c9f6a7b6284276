"""A pytest plugin that chooses the cases of `make test`. `--all-cases` runs every one.

`@pytest.mark.quick(n)` keeps n of a test's cases. They are chosen to cover each parameter's values
as evenly as they can, and then pairs of values. Ties are broken by the test's name, so different
tests keep different combinations. A test marked `slow` is left out, unless `--with-slow` is given.
"""

import collections
import itertools
import zlib


def pytest_addoption(parser):
    parser.addoption("--all-cases", action="store_true", help="ignore the `quick` marks")
    parser.addoption("--with-slow", action="store_true", help="run the `slow` tests too")


def pytest_collection_modifyitems(config, items):
    # A test that is named on the command line runs all of its cases.
    if config.getoption("--all-cases") or any("::" in argument for argument in config.args):
        return
    tests = collections.defaultdict(list)
    for item in items:
        if item.get_closest_marker("quick"):
            tests[item.path, item.originalname].append(item)
    with_slow = config.getoption("--with-slow")
    dropped = {item for item in items if item.get_closest_marker("slow") and not with_slow}
    for cases in tests.values():
        (count,) = cases[0].get_closest_marker("quick").args
        dropped |= set(cases) - set(_covering(cases, count))
    config.hook.pytest_deselected(items=list(dropped))
    items[:] = [item for item in items if item not in dropped]


def _covering(cases, count):
    uses = collections.Counter()

    def features(case):
        values = [(name, id(value)) for name, value in case.callspec.params.items()]
        return values, list(itertools.combinations(values, 2))

    def cost(case):
        singles, pairs = (sum(uses[feature] for feature in kind) for kind in features(case))
        return singles, pairs, zlib.crc32(case.name.encode())

    remaining = list(cases)
    for _ in range(min(count, len(cases))):
        best = min(remaining, key=cost)
        remaining.remove(best)
        uses.update(itertools.chain(*features(best)))
        yield best
