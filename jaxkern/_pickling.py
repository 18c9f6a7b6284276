"""Lets users store results: in exports, and in pickles that outlive a move of private modules.

A pickle names each class by its module. Classes that users store are therefore given a public
module name, and the private names that version 0.1 wrote stay importable.
"""

import json
import sys
import types

import jax

_FORMER_MODULES = {
    "Clustering": "jaxkern._ops.kmeans",
    "CompileError": "jaxkern._authoring.compiler",
    "Graph": "jaxkern._ops.graph",
    "Inspection": "jaxkern._authoring.module",
    "Measurement": "jaxkern._measure",
    "Solution": "jaxkern._ops.solution",
}


def publish(*classes: type, module: str = "jaxkern") -> None:
    """Makes `classes` pickle as `<module>.<name>`, and load under their former names too."""
    for cls in classes:
        cls.__module__ = module
        if former := _FORMER_MODULES.get(cls.__name__):
            _module(former.rpartition(".")[0])  # Python imports the parent first.
            setattr(_module(former), cls.__name__, cls)


def make_exportable(*classes: type) -> None:
    """Lets `jax.export` serialise functions that take or return these dataclass pytrees."""
    for cls in classes:
        jax.export.register_pytree_node_serialization(
            cls,
            serialized_name=f"jaxkern.{cls.__name__}",
            serialize_auxdata=lambda static_fields: json.dumps(static_fields).encode(),
            deserialize_auxdata=lambda data: tuple(json.loads(data)),
        )


def _module(name: str) -> types.ModuleType:
    return sys.modules.setdefault(name, types.ModuleType(name))
