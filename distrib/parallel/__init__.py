"""Process groups and embedding tables: the only place that imports TorchRec or calls a collective."""
