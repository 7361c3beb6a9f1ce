import argparse
import os

os.environ.update(
    WANDB_MODE="offline",
    WANDB_SILENT="true",
    WANDB_CONSOLE="off",
    WANDB_ERROR_REPORTING="false",
    MLFLOW_DISABLE_TELEMETRY="true",
    MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false",
    HF_HUB_DISABLE_TELEMETRY="1",
    HOOKBUS_QUIET="1",
    TQDM_DISABLE="1",
    OMP_NUM_THREADS="1",
)


def main() -> None:
    from benchmarks.speed import features, parts, steps, whole_runs
    from benchmarks.speed.measuring import quiet_scratch_folder

    sections = {
        "pairs": steps.every_pair,
        "sizes": steps.other_sizes,
        "parts": parts.parts,
        "runs": whole_runs.start_and_finish,
        "watch": features.watch,
        "media": features.media,
        "plugins": features.plugins,
        "reading": features.reading,
        "gpu": features.gpu,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(sections)}")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    for name in args.sections or sections:
        with quiet_scratch_folder() as out:
            print(f"\n## {name}\n", file=out)
            for row in sections[name](args.rounds):
                print("| " + " | ".join(row) + " |", file=out, flush=True)


main()
