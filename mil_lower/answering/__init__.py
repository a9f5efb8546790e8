"""`mil_lower.pipeline`: from a text, a picture or a recording to an answer, in the forms that transformers uses."""
