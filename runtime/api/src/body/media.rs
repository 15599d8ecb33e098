//! Images, sounds and videos, which every route refuses in the same words.

/// The types of content parts, and the fields of messages, in OpenAI's, Anthropic's, vLLM's and Ollama's requests.
const NAMES: &str = "image images image_url image_embeds image_pil input_image audio audio_url audio_embeds \
    input_audio video video_url input_video";

pub fn is_media(name: &str) -> bool {
    NAMES.split(' ').any(|own| own == name)
}

pub fn only_text(name: &str) -> String {
    format!("`{name}` is not supported: this server reads only text, even if the checkpoint is multimodal")
}
