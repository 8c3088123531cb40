"""Run in StepMix's environment: `run_stepmix.py MASKS.npz OUT.npz K SEED [ITERATIONS]`."""

import sys
import time

import numpy as np
from stepmix import StepMix
from threadpoolctl import threadpool_limits

if __name__ == "__main__":
    masks, (components, seed, *iterations) = np.load(sys.argv[1]), map(int, sys.argv[3:])
    # It converts to float64 in any case, and is not charged for that.
    training = masks["training"].reshape(len(masks["training"]), -1).astype(np.float64)
    limits = {"max_iter": iterations[0], "abs_tol": 0} if iterations else {}
    model = StepMix(components, measurement="binary", random_state=seed, verbose=0, progress_bar=0, **limits)
    with threadpool_limits(1):
        began = time.process_time()
        model.fit(training)
        seconds = time.process_time() - began
    parameters = model.get_parameters()
    np.savez(
        sys.argv[2],
        seconds=seconds,
        iterations=model.n_iter_,
        weights=parameters["weights"],
        means=parameters["measurement"]["pis"],
        components=[] if iterations else model.predict(training),
    )
