# Stands in for a site's image that has an HTCondor of its own. It is Debian's, but has another version number
# and another directory for its helpers, and apt does not know it. It also has an OSDF plug-in, which only says so.
ARG BASE
FROM $BASE
USER root
RUN sed -i '/^Package: condor$/,/^$/d' /var/lib/dpkg/status \
 && sed -i -E 's/(\$CondorVersion: [0-9]+\.[0-9]+\.)[0-9]/\19/' /usr/lib/libcondor_utils_*.so \
 && mv /usr/libexec/condor /opt/condor-helpers \
 && printf '%s\n' '#!/bin/sh' 'echo PluginType = \"FileTransfer\"' 'echo SupportedMethods = \"osdf\"' >/opt/osdf_plugin \
 && chmod +x /opt/osdf_plugin \
 && printf '%s\n' 'LIBEXEC = /opt/condor-helpers' 'FILETRANSFER_PLUGINS = $(FILETRANSFER_PLUGINS), /opt/osdf_plugin' \
    >/etc/condor/config.d/50-site \
 && rm -rf /opt/apptainer /usr/local/lib/pilot
USER nobody
