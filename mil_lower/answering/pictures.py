"""The tasks that read a picture in one call."""

from __future__ import annotations

from typing import Any

import numpy as np
from PIL import Image

from mil_lower.answering.depths import DepthEstimator
from mil_lower.answering.detecting import ObjectDetector
from mil_lower.answering.enlarging import Upscaler
from mil_lower.answering.looking import PictureTask
from mil_lower.answering.poses import PoseEstimator
from mil_lower.answering.scores import ranked, ranking_lines
from mil_lower.answering.segmenting import Segmenter
from mil_lower.answering.task import Task
from mil_lower.graph.errors import InvalidError
from mil_lower.graph.types import FLOAT32, Array
from mil_lower.workflow.keypoints import Keypoints
from mil_lower.workflow.maps import Depth
from mil_lower.workflow.meanings import ClassScores, Embedding, Values
from mil_lower.workflow.picture import Boxes, Enlarged, NewPicture, PictureFeatures
from mil_lower.workflow.segments import Segments

_TOP_K = 5
_POOLED = "pooler_output"


class PictureClassifier(PictureTask[ClassScores]):
    @property
    def applies(self) -> bool:
        return self.is_one_vector

    def answer(self, picture: Any, *, top_k: int | None = None, function_to_apply: Any = None) -> list[dict[str, Any]]:
        scores = self.look(picture)[self.output].ravel()
        return ranked(scores, self.meaning, _TOP_K if top_k is None else top_k, function_to_apply)

    def lines(self, answer: Any) -> list[str]:
        return ranking_lines(answer)


class PictureFeatureExtractor(PictureTask[PictureFeatures]):
    def answer(self, picture: Any, *, pool: bool | None = False, return_tensors: bool | None = False) -> Array:
        """Always an array, whatever `return_tensors` says."""
        if pool and _POOLED not in (port.name for port in self.signature.outputs):
            raise InvalidError(f"this model has no {_POOLED}: leave out pool, and pool the features yourself")
        return np.asarray(self.look(picture)[_POOLED if pool else self.output], FLOAT32)


class PictureEmbedder(PictureTask[Embedding | Values]):
    @property
    def applies(self) -> bool:
        return self.is_one_vector

    def __call__(self, inputs: Any = None, **options: Any) -> Any:
        """A vector, or for a list of pictures a matrix."""
        return np.asarray(super().__call__(inputs, **options), FLOAT32)

    def answer(self, picture: Any) -> Array:
        return np.ravel(self.look(picture)[self.output])


class PictureMaker(PictureTask[NewPicture]):
    def answer(self, picture: Any) -> Image.Image:
        made: Image.Image = self.look(picture)[self.output]
        return made


TASKS: dict[type, type[Task[Any, Any]]] = {
    ClassScores: PictureClassifier,
    PictureFeatures: PictureFeatureExtractor,
    Embedding: PictureEmbedder,
    Values: PictureEmbedder,
    Boxes: ObjectDetector,
    NewPicture: PictureMaker,
    Depth: DepthEstimator,
    Segments: Segmenter,
    Enlarged: Upscaler,
    Keypoints: PoseEstimator,
}
