"""What Dynamo did to a model: its graphs, breaks and recompiles."""
