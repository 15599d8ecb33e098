//! Chooses the credentials, in the order of AWS's own clients.

use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey as Key};

use crate::access::Access;
use crate::error::{ErrorKind, Result};

/// `builder` with credentials, and where they come from. With none, requests are not signed, as suits a public bucket.
pub fn configure(builder: AmazonS3Builder, access: &Access) -> Result<(AmazonS3Builder, Option<&'static str>)> {
    let own = |name| access.get_own(name);
    let (identity, settings) = if let Some(keys) = access_keys(access)? {
        ("AWS_ACCESS_KEY_ID", keys)
    } else if let Some((role, token)) = own("AWS_ROLE_ARN").zip(token_file(access, "AWS_WEB_IDENTITY_TOKEN_FILE")?) {
        let settings = vec![
            (Key::RoleArn, Some(role)),
            (Key::WebIdentityTokenFile, Some(token)),
            (Key::RoleSessionName, own("AWS_ROLE_SESSION_NAME").or(Some("shardwright"))),
            (Key::StsEndpoint, own("AWS_ENDPOINT_URL_STS")),
        ];
        ("the web identity of AWS_ROLE_ARN", settings)
    } else if let Some(path) = own("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI") {
        ("the ECS task's role", vec![(Key::ContainerCredentialsRelativeUri, Some(path))])
    } else if let Some((url, token)) =
        own("AWS_CONTAINER_CREDENTIALS_FULL_URI").zip(token_file(access, "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE")?)
    {
        let settings =
            vec![(Key::ContainerCredentialsFullUri, Some(url)), (Key::ContainerAuthorizationTokenFile, Some(token))];
        ("EKS Pod Identity", settings)
    } else if !access.is_for_tenant && access.flag("AWS_EC2_METADATA_DISABLED")? == Some(false) {
        // Only on request: a node's role belongs to all of its pods, the operator's included.
        ("the EC2 instance's role", vec![(Key::MetadataEndpoint, own("AWS_EC2_METADATA_SERVICE_ENDPOINT"))])
    } else {
        // Given no credentials at all, the library would turn to the metadata address.
        return Ok((builder.with_access_key_id("none").with_secret_access_key("none").with_skip_signature(true), None));
    };
    let given = settings.into_iter().filter_map(|(key, value)| Some((key, value?)));
    Ok((given.fold(builder, |builder, (key, value)| builder.with_config(key, value)), Some(identity)))
}

type Settings<'a> = Vec<(Key, Option<&'a str>)>;

fn access_keys(access: &Access) -> Result<Option<Settings<'_>>> {
    let names = ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"];
    let invalid = |problem: String| Err(ErrorKind::Denied.because(problem));
    let is_garbled = |name: &&str| access.get(name).is_some_and(|value| value.contains(char::is_control));
    if let Some(name) = names.into_iter().find(is_garbled) {
        return invalid(format!("{name} has a line break or another control character within it"));
    }
    match names.map(|name| access.get(name)) {
        [None, None, _] => Ok(None),
        [id @ Some(_), secret @ Some(_), token] => {
            Ok(Some(vec![(Key::AccessKeyId, id), (Key::SecretAccessKey, secret), (Key::Token, token)]))
        }
        _ => invalid(format!("only one of {} and {} is set", names[0], names[1])),
    }
}

fn token_file<'a>(access: &'a Access, name: &str) -> Result<Option<&'a str>> {
    let Some(path) = access.get_own(name) else { return Ok(None) };
    match std::fs::File::open(path) {
        Ok(_) => Ok(Some(path)),
        Err(cause) => Err(ErrorKind::Denied.because(format!("cannot read {name}, {path}: {cause}"))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn identity(variables: &[(&str, &str)]) -> Result<Option<&'static str>> {
        let access = Access::for_tenant(variables.iter().map(|&(name, value)| (name.to_owned(), value.to_owned())));
        Ok(configure(AmazonS3Builder::new(), &access)?.1)
    }

    #[test]
    fn a_tenant_gets_no_identity_of_this_machine() {
        let variables = [
            ("AWS_ROLE_ARN", "role"),
            ("AWS_WEB_IDENTITY_TOKEN_FILE", "Cargo.toml"),
            ("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI", "/role"),
            ("AWS_CONTAINER_CREDENTIALS_FULL_URI", "http://127.0.0.1:1"),
            ("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE", "Cargo.toml"),
            ("AWS_EC2_METADATA_DISABLED", "false"),
        ];
        assert_eq!(identity(&variables).unwrap(), None);
    }

    #[test]
    fn a_key_may_end_in_a_line_break_but_not_hold_one_or_be_alone() {
        let pair = |id| identity(&[("AWS_ACCESS_KEY_ID", id), ("AWS_SECRET_ACCESS_KEY", "secret\r\n")]);
        assert_eq!(pair("id\n").unwrap(), Some("AWS_ACCESS_KEY_ID"));
        assert!(pair("i\nd").unwrap_err().message.contains("line break"));
        assert!(pair("").unwrap_err().message.contains("only one of"));
    }
}
