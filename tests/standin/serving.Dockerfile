# Stand-ins that hold a serving engine's real Python. PARENT is as in the Dockerfile beside this one.
ARG PARENT
FROM ${PARENT} AS common
LABEL io.rocmimg.notice="The base is a stand-in (CPU torch labelled as ROCm). It cannot train on a GPU."
ENV PATH=/opt/python/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
CMD ["/bin/bash"]

FROM common AS vllm
RUN --mount=type=bind,target=/ctx --mount=type=cache,target=/root/.cache/uv --mount=type=secret,id=ca \
    python -B /ctx/serving_shape.py
ENV UV_INDEX_STRATEGY=unsafe-best-match UV_LINK_MODE=copy MAX_JOBS="" \
    PYTORCH_ROCM_ARCH="gfx90a;gfx942;gfx950;gfx1100"
WORKDIR /app
ENTRYPOINT ["vllm", "serve"]

FROM common AS sglang
RUN --mount=type=bind,target=/ctx --mount=type=cache,target=/root/.cache/uv --mount=type=secret,id=ca \
    python -B /ctx/shape.py venv && /opt/venv/bin/python -B /ctx/serving_shape.py
ENV PATH=/opt/venv/bin:/opt/rocm/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin \
    PYTORCH_ROCM_ARCH="gfx942;gfx950;gfx1250" SETUPTOOLS_SCM_PRETEND_VERSION="" SGLANG_USE_AITER=1
WORKDIR /sgl-workspace
