"""The Chatend aggregate: a session's events, its boxes, and the model input they give."""
