# An image that serves with no compiler. No GPU is needed to build it. From the repository's root:
#     docker build -f deploy/Dockerfile --build-arg MODELS="qwen3.5-35b --tp 1,4" -t moejit-serve .
# docs/deployment.md explains each step.
ARG CUDA=13.0.1

FROM nvidia/cuda:${CUDA}-devel-ubuntu24.04 AS build
RUN apt-get update && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
    g++ cmake ninja-build libfmt-dev nlohmann-json3-dev libcli11-dev libxxhash-dev libfccp-dev libarchive-dev zlib1g-dev
COPY . /src
RUN cmake -S /src -B /build -G Ninja -DMOEJIT_BUILD_TESTS=OFF && cmake --build /build && \
    cmake --install /build --prefix /opt/moejit --strip
ENV PATH=/opt/moejit/bin:$PATH
ARG MODELS=qwen3.5-35b
ARG ARCH=sm_90a
RUN moejit build $MODELS --arch $ARCH --records /src/deploy/records --cache /staging/cache
RUN moejit cache export /staging/kernels.tar.gz --cache /staging/cache

# The base image has no NVRTC. Your engine's image can take its place.
FROM nvidia/cuda:${CUDA}-base-ubuntu24.04
COPY --from=build /opt/moejit /opt/moejit
ENV PATH=/opt/moejit/bin:$PATH LD_LIBRARY_PATH=/opt/moejit/lib:$LD_LIBRARY_PATH
RUN --mount=from=build,source=/staging,target=/staging \
    moejit cache import /staging/kernels.tar.gz --cache /opt/moejit/kernels && chmod -R a=rX /opt/moejit/kernels
ENV MOEJIT_CACHE_PATH=/opt/moejit/kernels MOEJIT_NO_COMPILE=1 MOEJIT_LOG=warning
USER 54321:54321
# The image is not made unless this user finds every kernel.
ARG MODELS=qwen3.5-35b
ARG ARCH=sm_90a
RUN moejit cache verify && moejit build $MODELS --arch $ARCH
