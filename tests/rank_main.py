"""One rank of `support.on_ranks`."""

import json
import sys
from pathlib import Path

import torch.distributed as dist

from distrib import cli
from distrib.errors import UserError

plan = Path(sys.argv[1])
dist.init_process_group(sys.argv[2])
errors = []
for command in json.loads(plan.read_text()):
    try:
        cli.dispatch(command)
        errors.append(None)
    except UserError as error:
        errors.append(str(error))
    dist.barrier()
plan.with_suffix(f".{dist.get_rank()}").write_text(json.dumps(errors))
dist.destroy_process_group()
