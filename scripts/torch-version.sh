#!/usr/bin/env bash
# Prints the minor version of torch that this checkout is set to.
sed -n 's/^dependencies = .*"torch==\(.*\)\.\*".*/\1/p' "$(dirname "$0")/../python/pyproject.toml"
