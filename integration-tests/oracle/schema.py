"""Prints, for each config, the places at which a JSON Schema refuses it.

Usage: schema.py SCHEMA CONFIG...
"""

import json
import re
import sys
from pathlib import Path

from jsonschema import Draft7Validator

COMMENT_LINE = re.compile(r"^\s*//.*$", re.MULTILINE)

schema, *configs = (json.loads(COMMENT_LINE.sub("", Path(it).read_text())) for it in sys.argv[1:])
Draft7Validator.check_schema(schema)
faults = (Draft7Validator(schema).iter_errors(config) for config in configs)
print(json.dumps([[f"{fault.json_path}: {fault.message}" for fault in found] for found in faults]))
