FROM python:3.11-slim AS build

ENV PATH=/opt/closeranks/bin:$PATH PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
RUN python -m venv /opt/closeranks

# What to give pip for PyTorch, such as `torch==2.13.0`. It comes first, so that an upgrade does not fetch it again.
ARG TORCH=""
RUN if [ -n "$TORCH" ]; then pip install $TORCH; fi

WORKDIR /source
COPY . .
RUN pip install --constraint constraints.txt '.[postgres]'


FROM python:3.11-slim

# A new volume takes its owner from the folder that it is mounted on, so each must exist here.
RUN useradd --create-home --uid 1000 closeranks \
    && install -d -o closeranks -g closeranks /var/lib/closeranks /secrets/postgres /secrets/redis /secrets/join
COPY --from=build /opt/closeranks /opt/closeranks

ENV PATH=/opt/closeranks/bin:$PATH CLOSERANKS_HOME=/var/lib/closeranks PYTHONUNBUFFERED=1
USER closeranks
WORKDIR /home/closeranks
CMD ["closeranks", "--help"]
