TEST_PACKAGES += dnsmasq-base iproute2 python3 tinyproxy-bin
BENCH_PACKAGES += iperf3 iproute2 passt slirp4netns
