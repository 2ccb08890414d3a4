"""Check this machine's devices against a CPU reference. Needs no PyTorch, data or network.

Checks the outputs and gradients of both the XLA and the Triton implementation, runs a train step
and a checkpoint round trip in each parallel mode (data, fsdp and pmap), and measures inference
throughput. The exit status is 0 if every check passes, and 1 otherwise. Under srun, all tasks run
as one distributed job.

examples:
  mivolo check
  mivolo check --quick
  srun --nodes=2 --ntasks-per-node=8 --gpus-per-node=8 --cpus-per-task=12 mivolo check
"""

from argparse import ArgumentParser, Namespace

from mivolo_jax.runtime import enable_cpu_backend


def add_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of `mivolo check` to `parser`."""
    parser.add_argument(
        "--quick",
        action="store_true",
        help="use tiny models: faster, but the kernels are not checked at the real models' shapes",
    )
    parser.add_argument(
        "--distributed",
        action="store_true",
        help="connect to the other hosts of a TPU slice or an Open MPI job",
    )
    parser.add_argument(
        "--workdir",
        help="a directory for temporary checkpoints, which all hosts must be able to access "
        "(default: the system's temporary directory, or with several hosts the current directory)",
    )


def run_command(arguments: Namespace) -> int:
    """Run `mivolo check` with the parsed `arguments`, and return its exit status."""
    enable_cpu_backend()

    import jax

    from mivolo_jax import slurm
    from mivolo_jax.device_check.run import check_devices
    from mivolo_jax.training.distributed import collectives

    collectives.initialize_distributed(enabled=arguments.distributed or slurm.get_task_count() > 1)
    report = check_devices(arguments.quick, arguments.workdir)
    if jax.process_index() == 0:
        print(report, flush=True)
    # Wait until process 0 has printed the report, because srun may kill all tasks as soon as one
    # exits with status 1. The all-gather serves as a barrier.
    collectives.all_gather_strings("")
    return 0 if report.passed else 1
