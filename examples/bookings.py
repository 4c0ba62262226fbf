"""Write train.jsonl and test.jsonl: requests for a table, each answered with its booking as JSON.

The test's names and towns are not in the training set, so a model must learn to copy them.
"""

import json
import random
from pathlib import Path

NAMES = ["Ada", "Bruno", "Chen", "Dara", "Emil", "Farah", "Gus", "Hana", "Ivo", "Jun", "Kofi", "Lena"]
TOWNS = ["Oslo", "Lima", "Porto", "Kyoto", "Accra", "Perth", "Quito", "Turin", "Hanoi", "Leeds", "Tunis", "Graz"]
DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"]
GUESTS = {2: "two", 3: "three", 4: "four", 5: "five", 6: "six", 7: "seven", 8: "eight"}
REQUESTS = [
    "This is {name}. A table for {guests} in {town} on {day}, please.",
    "Can {guests} of us eat in {town} this {day}? My name is {name}.",
    "{name} needs dinner for {guests} people on {day}, somewhere in {town}.",
    "We'll be in {town} on {day}. Book for {guests}, under {name}.",
]


def conversation(names: list[str], towns: list[str]) -> dict[str, object]:
    name, town, day, guests = (random.choice(list(options)) for options in (names, towns, DAYS, GUESTS))
    request = random.choice(REQUESTS).format(name=name, town=town, day=day, guests=GUESTS[guests])
    booking = json.dumps({"name": name, "town": town, "day": day[:3], "guests": guests})
    return {"messages": [{"role": "user", "content": request}, {"role": "assistant", "content": booking}]}


if __name__ == "__main__":
    random.seed(0)
    for file, count, part in (("train.jsonl", 300, slice(9)), ("test.jsonl", 20, slice(9, None))):
        lines = (json.dumps(conversation(NAMES[part], TOWNS[part])) + "\n" for _ in range(count))
        Path(file).write_text("".join(lines), encoding="utf-8")
