# See docs/docker.md. Ubuntu 22.04 is a release that Vivado supports, so a mounted installation can run here too.
FROM ubuntu:22.04

# The first line of packages is for Vivado. The second is for the back end finn_hls: FINN downloads its HLS library
# with git, wget and unzip, and compiles its simulations with g++, make and Boost.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends \
        ca-certificates libpixman-1-0 libtinfo5 libudev1 libx11-6 locales \
        build-essential git libboost-program-options-dev unzip wget zip \
    && locale-gen en_US.UTF-8 \
    && rm -rf /var/lib/apt/lists/*

COPY --from=mambaorg/micromamba:2.5.0 /bin/micromamba /usr/local/bin/micromamba
WORKDIR /opt/bitfold
COPY environment.yml environment-finn.yml ./
RUN micromamba create --yes --quiet --prefix /opt/env --file environment.yml \
    && micromamba create --yes --quiet --prefix /opt/env-finn --file environment-finn.yml \
    && micromamba clean --all --yes --quiet

COPY pyproject.toml README.md LICENSE ./
RUN /opt/env-finn/bin/python -m pip install --quiet --no-cache-dir --group finn

COPY flow flow
COPY models models
COPY notebooks notebooks
ARG EXTRAS=cluster,notebooks,train
RUN /opt/env/bin/python -m pip install --quiet --no-cache-dir ".${EXTRAS:+[$EXTRAS]}"

# The calling user has no account here, but PyTorch needs a user name and Verilator's cache a home directory.
ENV PATH=/opt/env/bin:$PATH HOME=/tmp USER=bitfold LANG=en_US.UTF-8
# Without this preload, Vivado's licence manager can abort in a container.
ENV LD_PRELOAD=/lib/x86_64-linux-gnu/libudev.so.1
WORKDIR /project
ENTRYPOINT ["sh", "-c", "PATH=$PATH${XILINX_VIVADO:+:$XILINX_VIVADO/bin}${XILINX_HLS:+:$XILINX_HLS/bin}${XILINX_VITIS:+:$XILINX_VITIS/bin} exec \"$@\"", "entrypoint"]
CMD ["bitfold", "--help"]
