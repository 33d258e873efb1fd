"""A model as one graph from `torch.export`, for the paths that compile one."""

from crosspath.paths.export.graph import ExportedGraph, GraphCompiled, graph_stage

__all__ = ["ExportedGraph", "GraphCompiled", "graph_stage"]
