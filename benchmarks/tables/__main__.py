import os
import signal
import sys
import time


def main() -> None:
    started = time.monotonic()
    # Set before NumPy and PyTorch load, here and in the workers.
    os.environ |= dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
    from benchmarks.tables.command import dispatch
    from distrib.errors import UserError

    # A job that is told to end still writes its table.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        dispatch(sys.argv[1:], started)
    except (UserError, OSError) as error:
        sys.exit(f"tables: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
