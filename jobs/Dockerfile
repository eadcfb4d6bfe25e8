# One image for the head and the workers. From the repository's root:
#
#   docker build -f jobs/Dockerfile -t REGISTRY/shardtok:0.2.0 .
FROM rayproject/ray:2.61.0-py311-cu130

# Such as "--extra clip --extra codecs".
ARG EXTRAS=""

COPY --chown=ray pyproject.toml constraints.txt /home/ray/shardtok/
WORKDIR /home/ray/shardtok
# The libraries come first, so that a change to the code keeps this layer.
RUN uv pip install --system --no-cache -r pyproject.toml -c constraints.txt $EXTRAS

COPY --chown=ray README.md ./
COPY --chown=ray pipeline pipeline
COPY --chown=ray jobs jobs
RUN uv pip install --system --no-cache --no-deps . && shardtok --version
