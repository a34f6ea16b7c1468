//! The commands that the operator has turned off.

use super::Command;

/// Rules in lower case: `flushall`, `config|set` or `@dangerous`.
#[derive(Clone, Copy)]
pub struct DenyList<'a>(pub &'a [String]);

impl<'a> DenyList<'a> {
    pub fn covers(self, command: &Command) -> bool {
        self.0.iter().any(|rule| applies(rule, command))
    }

    /// What the operator may have meant otherwise, given all commands.
    pub fn doubts(self, commands: &[&Command]) -> Vec<String> {
        let is_idle = |rule: &&'a String| !commands.iter().any(|it| applies(rule, it));
        let idle = self.0.iter().filter(is_idle);
        let mut doubts: Vec<_> = idle
            .map(|rule| format!("clients.deny: {rule:?} names nothing that can be denied"))
            .collect();
        let is_script = |command: &Command| matches!(command.kind, super::Kind::Script(_));
        if !self.0.is_empty() && commands.iter().any(|it| is_script(it) && !self.covers(it)) {
            doubts.push(
                "clients.deny does not reach inside scripts; deny @scripting too, or take the \
                 commands from the cluster's user"
                    .into(),
            );
        }
        doubts
    }
}

/// As in a server's ACL, nothing denies the commands that log in and out.
fn applies(rule: &str, command: &Command) -> bool {
    let family = command.name.split('|').next();
    !command.flags.no_auth
        && (rule == command.name
            || Some(rule) == family
            || !command.flags.container && command.categories.iter().any(|it| it == rule))
}
