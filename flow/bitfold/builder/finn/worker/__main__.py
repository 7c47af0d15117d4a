"""Answers the request file in the working directory. See `job.run_job`."""

import pickle
from pathlib import Path

from bitfold.builder.finn.job import REQUEST_FILE, RESPONSE_FILE, FinnFailure, FinnResult
from bitfold.builder.finn.worker.compilation import FinnCompilation
from bitfold.runtime.errors import BitfoldError

response: FinnResult | FinnFailure
try:
    response = FinnCompilation(pickle.loads(Path(REQUEST_FILE).read_bytes())).result
except BitfoldError as error:
    response = FinnFailure(type(error), str(error), vars(error))
Path(RESPONSE_FILE).write_bytes(pickle.dumps(response))
