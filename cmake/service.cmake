# The files for systemd and udev. systemd finds them, and the daemon, below /usr and /usr/local.

install(DIRECTORY systemd/system systemd/user DESTINATION lib/systemd)
install(FILES systemd/sysusers.conf DESTINATION lib/sysusers.d RENAME tensord.conf)
install(FILES systemd/udev.rules DESTINATION lib/udev/rules.d RENAME 60-tensord.rules)
