"""A script that builds its own configuration. Its last argument is the "zerod" section, as JSON."""

import json
import sys

import zerod
from oracle import Language, make_config, tokens, train

if __name__ == "__main__":
    config = make_config(zerod=json.loads(sys.argv[-1]))
    train(zerod.initialize(model=Language(), config=config)[0], [tokens(0)])
