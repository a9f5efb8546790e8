"""The Swift package for a converted model. Its library is the twin of mil_lower.workflow and .answering."""
