# Any part of docs/configuration.md. wholetrace applies a change within 10 s. For example:
#
# redact:
#   personal: [email, card]
# sample:
#   rate: 0.2
#
# To remove every setting later, write {}.
