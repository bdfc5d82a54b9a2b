"""What a script does first."""

from accelerate import Accelerator

from samestep.engine.checkpoints import run_folder
from samestep.engine.checkpoints.kept_options import keep_stored_options, report_kept_options
from samestep.engine.distributed.collectives import on_main
from samestep.engine.distributed.launch import make_accelerator
from samestep.engine.randomness.seeding import seed_globals
from samestep.utils.logger import Logger
from samestep.utils.options import TrainOptions


def start_run(args: TrainOptions) -> tuple[Accelerator, Logger]:
    """Join the other processes, claim the run folder, and seed the generators that will draw the first weights.

    If the folder holds a run to resume, the options that the command leaves out get that run's values.
    """
    kept = keep_stored_options(args)
    began_in_fp32 = args.start_epoch != 0 and run_folder.stored_precision(args.checkpoint_dir) == "no"
    accelerator = make_accelerator(args, began_in_fp32)
    logger = Logger(args.checkpoint_dir, accelerator)
    if not args.test_only:  # which claims each file as it writes it
        on_main(accelerator, lambda: run_folder.claim(logger.folder, args), f"claim {logger.folder}")
    report_kept_options(kept, logger)
    seed_globals(args.seed, "model", device=accelerator.device)
    return accelerator, logger
