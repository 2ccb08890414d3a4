#!/usr/bin/env bash
# Track the people in a video. Needs the `video` extra.
# Writes frames.csv, frames.tracks.csv and the annotated video to OUTPUT_DIRECTORY.
#
#     examples/annotate_video.sh VIDEO OUTPUT_DIRECTORY [--model MODEL] [--detector DETECTOR]
set -euo pipefail
video=$1
output_directory=$2
shift 2

mivolo predict "$video" --output "$output_directory/frames.csv" --draw "$output_directory" "$@"
