"""From a Python step to a graph: the only code that reads jaxprs or knows NNX and Linen."""
