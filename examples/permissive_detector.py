"""Detect faces and bodies with permissively licensed models: YuNet (MIT) and DETR (Apache-2.0).

Usage: python examples/permissive_detector.py IMAGE... [--model MODEL] [--yunet FILE]

This script needs the `torch` extra. In your own program, copy the class, and pass an instance to
`mj.Estimator(model, detector)`.
"""

import argparse

import torch
import transformers

import mivolo_jax as mj

BODY_MODEL = "facebook/detr-resnet-50"


class PermissiveDetector:
    """Detects faces with YuNet, and bodies as DETR's COCO class "person".

    Args:
        yunet: "yunet" to download the face detector, or the path of its `.onnx` file.
        body_confidence: The score, from 0 to 1, that a body must exceed to be returned.
    """

    def __init__(self, yunet="yunet", body_confidence=0.9):
        self.body_confidence = body_confidence
        self.face_detector = mj.load_detector(yunet)
        self.processor = transformers.AutoImageProcessor.from_pretrained(BODY_MODEL)
        self.body_model = transformers.AutoModelForObjectDetection.from_pretrained(BODY_MODEL)
        self.body_model.to("cuda" if torch.cuda.is_available() else "cpu")

    def __call__(self, image):
        """Return the `mj.Detections` in `image`, an RGB uint8 array [height, width, 3]."""
        face_detections = self.face_detector(image)
        body_boxes, body_scores = self.detect_bodies(image)
        return mj.Detections(
            face_detections.faces, body_boxes, face_detections.face_scores, body_scores
        )

    @torch.inference_mode()
    def detect_bodies(self, image):
        """Return the body boxes [n, 4] in `image` as x0, y0, x1, y1, and their scores [n]."""
        height, width = image.shape[:2]
        inputs = self.processor(torch.tensor(image.copy()).permute(2, 0, 1), return_tensors="pt")
        outputs = self.body_model(**inputs.to(self.body_model.device))
        (detected_objects,) = self.processor.post_process_object_detection(
            outputs, threshold=self.body_confidence, target_sizes=[(height, width)]
        )
        is_person = detected_objects["labels"] == self.body_model.config.label2id["person"]
        boxes = detected_objects["boxes"][is_person].cpu().numpy()
        scores = detected_objects["scores"][is_person].cpu().numpy()
        return boxes.clip(0, (width, height, width, height)), scores


def main():
    """Print the age, the gender and the boxes of each person in the images."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("images", nargs="+", metavar="IMAGE")
    parser.add_argument("--model", help="a model name or path (default: MiVOLO v2)")
    parser.add_argument("--yunet", default="yunet", help="a YuNet file (default: download it)")
    arguments = parser.parse_args()

    model = mj.load(arguments.model) if arguments.model else mj.load()
    estimator = mj.Estimator(model, PermissiveDetector(arguments.yunet))
    for path in arguments.images:
        for person in estimator.from_image(mj.read_image(path)):
            print(path, person)


if __name__ == "__main__":
    main()
