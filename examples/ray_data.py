"""Use `mj.Estimator` as a Ray Data stage, which reads images and writes one Parquet row per person.

Usage: python examples/ray_data.py IMAGE_DIRECTORY OUTPUT_DIRECTORY MODEL DETECTOR

This script needs Ray: pip install "ray[data]"
"""

import sys

import pyarrow as pa
import ray

import mivolo_jax as mj

# The schema is explicit, because column types cannot be inferred from a batch without people.
SCHEMA = pa.schema({"image": pa.string(), "age": pa.float64(), "gender": pa.string()})


class AgeEstimationStage:
    """Maps a batch of image files to a table of people. Each Ray actor has one instance."""

    def __init__(self, model, detector):
        # Ray provides the parallelism, so the estimator starts no worker processes.
        self.estimator = mj.Estimator(model, detector, workers=0)

    def __call__(self, batch):
        # The estimator names in-memory images "<input 0>", "<input 1>" and so on.
        path_by_name = {
            f"<input {index}>": path for index, path in enumerate(batch["path"].to_pylist())
        }
        results = self.estimator.predict(batch["bytes"].to_pylist(), allow_unreadable=True)
        rows = [row | {"image": path_by_name[row["image"]]} for row in mj.rows(results)]
        return pa.Table.from_pylist(rows, SCHEMA)


if __name__ == "__main__":
    image_directory, output_directory, model, detector = sys.argv[1:]
    ray.init()
    gpu_count = int(ray.cluster_resources().get("GPU", 0))
    images = ray.data.read_binary_files(image_directory, include_paths=True)
    people = images.map_batches(
        AgeEstimationStage,
        fn_constructor_args=(model, detector),
        compute=ray.data.ActorPoolStrategy(size=gpu_count or 1),  # one actor per GPU
        num_gpus=1 if gpu_count else 0,
        batch_size=1024,
        batch_format="pyarrow",
    )
    people.write_parquet(output_directory)
