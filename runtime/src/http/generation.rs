//! One request's tokens, turned into pieces of text. Streamed or not, a reply is made of these.

use axum::http::StatusCode;
use tokio::sync::mpsc::UnboundedReceiver;

use super::ApiError;
use crate::engine::{Event, Finish};
use crate::text::{Decoder, StopFilter};

/// Dropping it cancels the request.
pub struct Generation {
    pub events: UnboundedReceiver<Event>,
    pub decoder: Decoder,
    pub stops: StopFilter,
}

#[derive(Default)]
pub struct Piece {
    pub text: String,
    pub tokens: Vec<Token>,
    pub finish: Option<Finish>,
}

pub struct Token {
    pub id: u32,
    pub log_probability: f32,
}

impl Generation {
    /// The next token, with whatever text it releases.
    pub async fn next(&mut self) -> Result<Piece, ApiError> {
        let (id, log_probability, finish) = match self.events.recv().await {
            Some(Event::Token { id, log_probability, finish }) => (id, log_probability, finish),
            Some(Event::NotFinite) => {
                return Err(ApiError::internal("the model's logits are NaN or infinite for this prompt"));
            }
            None => {
                return Err(ApiError::new(
                    StatusCode::SERVICE_UNAVAILABLE,
                    "the server stopped before the reply was complete",
                ));
            }
        };
        // The token that ends the sequence is not part of its text.
        let mut text = if finish == Some(Finish::Stop) {
            String::new()
        } else {
            self.decoder.push(id).map_err(ApiError::internal)?
        };
        if finish.is_some() {
            text += &self.decoder.pending().map_err(ApiError::internal)?;
        }
        let (mut text, stopped) = self.stops.push(&text);
        let finish = if stopped { Some(Finish::Stop) } else { finish };
        if finish.is_some() {
            text += &self.stops.flush();
            self.events.close();
        }
        Ok(Piece { text, tokens: vec![Token { id, log_probability }], finish })
    }

    pub async fn whole(mut self) -> Result<Piece, ApiError> {
        let mut whole = Piece::default();
        while whole.finish.is_none() {
            let piece = self.next().await?;
            whole.text += &piece.text;
            whole.tokens.extend(piece.tokens);
            whole.finish = piece.finish;
        }
        Ok(whole)
    }
}
