# The template of the e2b-code-interpreter packages:
#
#     marcot build -t code-interpreter-v1 templates/code-interpreter
#
# BASE is any image with bash, pip and Python 3.11 or later.
ARG BASE=python:3.13-slim
FROM ${BASE}

COPY requirements.txt /opt/interpreter/
RUN python3 -m pip install --no-cache-dir --disable-pip-version-check -r /opt/interpreter/requirements.txt
# Spares each sandbox the search for fonts.
RUN python3 -c "import matplotlib.font_manager"

COPY server.py kernel.py charts.py /opt/interpreter/
LABEL e2b.start="exec python3 /opt/interpreter/server.py" \
      e2b.ready="bash -c ': </dev/tcp/127.0.0.1/49999'"
