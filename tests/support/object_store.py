"""S3 from moto, behind a door that knows one access key and can be told to fail."""

import json
import logging
import re
import sys
from itertools import count
from pathlib import Path

ACCESS_KEY, SECRET = "DUMMYACCESSKEY7QX", "dummy-secret-9zk41"


def environment(endpoint, access_key=ACCESS_KEY):
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": access_key,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": "/dev/null",
        "AWS_SHARED_CREDENTIALS_FILE": "/dev/null",
        "AWS_MAX_ATTEMPTS": "2",  # s3fs retries on top of this
        "NO_PROXY": "*",
        "no_proxy": "*",
    }


def serve(host, port, faults):
    """The file `faults` may hold [a pattern of "METHOD /path", n, status, code]: every nth match then fails."""
    from moto.server import create_backend_app
    from werkzeug.serving import run_simple
    from werkzeug.wrappers import Request, Response

    s3, matches = create_backend_app("s3"), count(1)

    def refusal(request):
        if f"Credential={ACCESS_KEY}/" not in request.headers.get("Authorization", ""):
            return 403, "InvalidAccessKeyId"
        if Path(faults).exists():
            pattern, every, *answer = json.loads(Path(faults).read_text())
            if re.match(pattern, f"{request.method} {request.path}") and next(matches) % every == 0:
                return answer
        return None

    @Request.application
    def door(request):
        if (refused := refusal(request)) is None:
            return s3
        request.get_data()
        print("refused", *refused, flush=True)
        return Response(f"<Error><Code>{refused[1]}</Code><Message>{refused[1]}</Message></Error>", refused[0])

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    run_simple(host, int(port), door, threaded=True)


if __name__ == "__main__":
    serve(*sys.argv[1:])
