"""What lies between a user's text, picture or recording and the answer: as plain data, and the interpreter of it."""
