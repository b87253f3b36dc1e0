#!/bin/sh
# Install the Debian packages named as arguments, and leave none of their services running. Needs root.
set -eu
export DEBIAN_FRONTEND=noninteractive

# Parallel tests may call this concurrently, and apt fails if another instance holds its lock.
exec 9<"$0"
flock 9

apt-get update -qq
apt-get install -qq --no-install-recommends "$@" 9<&-

# Debian starts a server when it installs it, and its Redis would hold the port that ours needs.
for package in "$@"; do
    if [ -x "/etc/init.d/$package" ]; then
        invoke-rc.d "$package" stop
        update-rc.d "$package" disable
    fi
done
