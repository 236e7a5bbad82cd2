"""For each task, what stands between a user's texts or images and the model."""

from oarlock_hub import _serving
from oarlock_hub._pipelines.answering import QuestionAnswering
from oarlock_hub._pipelines.base import Pipeline
from oarlock_hub._pipelines.classification import ImageClassification, Reranking, TextClassification
from oarlock_hub._pipelines.embedding import ImageEmbedding, TextEmbedding
from oarlock_hub._pipelines.tagging import TokenClassification

PIPELINES: dict[str, type[Pipeline]] = {
    _serving.EMBEDDINGS: TextEmbedding,
    _serving.RERANKING: Reranking,
    _serving.TEXT_CLASSIFICATION: TextClassification,
    _serving.TOKEN_CLASSIFICATION: TokenClassification,
    _serving.QUESTION_ANSWERING: QuestionAnswering,
    _serving.IMAGE_CLASSIFICATION: ImageClassification,
    _serving.IMAGE_EMBEDDINGS: ImageEmbedding,
}
