//! Fits an agent's conversation to a template's rules for roles. Responses and Messages have no such rules, so agents
//! send instructions anywhere, and several messages of one role in a row.

use shardwright_text::Chat;

use super::message::{Message, Role};

pub fn fit_to_template(messages: Vec<Message>, chat: &Chat) -> Vec<Message> {
    let mut fitted: Vec<Message> = Vec::with_capacity(messages.len());
    for mut message in messages {
        let is_leading = matches!(&fitted[..], [first] if is_instruction(first));
        // Moving a later instruction to the start would change the prompt's prefix, and lose the cache.
        if is_instruction(&message) && !fitted.is_empty() && !is_leading && !chat.takes_later_system() {
            message = Message::new(Role::User, message.content);
        }
        let joins = |last: &&mut Message| {
            (is_leading && is_instruction(&message))
                || (last.is(Role::User) && message.is(Role::User) && !chat.takes_repeated_user())
        };
        match fitted.last_mut().filter(joins) {
            Some(last) => last.content.extend(["\n\n", &message.content]),
            None => fitted.push(message),
        }
    }
    fitted
}

fn is_instruction(message: &Message) -> bool {
    message.is(Role::System) || message.is(Role::Developer)
}
