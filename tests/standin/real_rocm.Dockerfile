# PARENT is as in the Dockerfile beside this one. real_rocm.py fills in the other image.
ARG PARENT
FROM ${PARENT} AS python

FROM DEBIAN_WITH_ROCM AS real-rocm
LABEL io.rocmimg.notice="The base is a stand-in (CPU torch beside Debian's ROCm). It cannot train on a GPU."
ENV PATH=/opt/python/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
CMD ["/bin/bash"]
COPY lib /usr/lib
COPY --from=python /opt/python /opt/python
RUN --mount=type=bind,target=/ctx --mount=type=cache,target=/root/.cache/uv --mount=type=secret,id=ca \
    ldconfig && python -B /ctx/real_rocm_shape.py
