"""From a model to a package: the steps in order, their options and their summary."""
