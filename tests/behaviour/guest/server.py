"""Keeps a number in memory, adds to it what comes in, and answers with the sum."""

import os

total = 0
os.mkfifo("/run/in")
os.mkfifo("/run/out")
while True:
    with open("/run/in") as question:
        total += int(question.read())
    with open("/run/out", "w") as answer:
        answer.write(str(total))
