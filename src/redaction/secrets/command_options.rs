//! The command-line options and SQL keywords whose argument is a password.

#[derive(Clone, Copy)]
pub(super) enum ArgumentKind {
    /// `user:password`.
    UserAndPassword,
    /// The password, with no space after the option.
    Attached,
    /// The password. Other commands give the option another meaning, so it must be in the same
    /// simple command.
    Separate,
    /// The password, in quotes or unlike a keyword.
    Literal,
}

/// Each option, its argument, and the commands that give it that meaning. With no command, the
/// option is enough.
pub(super) const PASSWORD_OPTIONS: &[(&str, ArgumentKind, &[&str])] = &[
    (" -u ", ArgumentKind::UserAndPassword, &["curl "]),
    ("--user ", ArgumentKind::UserAndPassword, &["curl "]),
    (
        " -p ",
        ArgumentKind::Separate,
        &[
            "sshpass ",
            " login ",
            "mongosh ",
            "mongodump ",
            "mongorestore ",
        ],
    ),
    (
        " -p",
        ArgumentKind::Attached,
        &[
            "mysql ",
            "mysqldump ",
            "mysqladmin ",
            "mariadb ",
            "sshpass ",
        ],
    ),
    (
        " -P ",
        ArgumentKind::Separate,
        &["sqlcmd ", "zip ", "mosquitto_"],
    ),
    (" -a ", ArgumentKind::Separate, &["redis-cli "]),
    (
        " -w ",
        ArgumentKind::Separate,
        &["ldapsearch ", "ldapmodify ", "ldapadd "],
    ),
    ("IDENTIFIED BY ", ArgumentKind::Literal, &[]),
    // `identified by`. It is split here because the trigger `ide` occurs in many of the Runtime's
    // attribute keys.
    ("ied by ", ArgumentKind::Literal, &["' identifi"]),
    ("To-SecureString ", ArgumentKind::Literal, &[]),
];
