"""The `field` suite: the default rules beside FedAvg, on small tasks of many kinds."""
