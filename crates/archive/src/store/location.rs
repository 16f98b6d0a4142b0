//! From a URL and the environment to an object store; and keeping credentials out of all that is said about it.

use std::path::PathBuf;
use std::sync::Arc;

use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey as Key};
use object_store::local::LocalFileSystem;
use object_store::prefix::PrefixStore;
use object_store::{ClientConfigKey, ObjectStore, RetryConfig};
use url::Url;

use crate::{Error, Result};

/// The variables whose values are credentials, or may hold some.
const SECRET_WORDS: [&str; 4] = ["KEY", "TOKEN", "SECRET", "PROXY_URL"];
const SHORTEST_SECRET: usize = 3;

pub struct Location {
    /// With no slash at its end.
    pub url: String,
    pub objects: Arc<dyn ObjectStore>,
    /// That of a `file://` URL.
    pub directory: Option<PathBuf>,
}

/// None of these errors quotes the URL, which may hold credentials.
fn parse(text: &str) -> Result<Url> {
    let refused = |reason: &str| Err(Error::Refused(format!("the archive's URL {reason}")));
    let Some(url) =
        Url::parse(text).ok().filter(|url| ["file", "s3"].contains(&url.scheme()) && text.contains("://"))
    else {
        return refused("must be s3://BUCKET/PATH or file:///ABSOLUTE/PATH, with no credentials in it");
    };
    // A secret with a slash in it would pass for a path.
    if url.scheme() == "s3" && text.contains('@')
        || !url.username().is_empty()
        || url.password().is_some()
        || url.query().is_some()
        || url.fragment().is_some()
    {
        return refused(
            "has `@`, `?` or `#`; give credentials in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, and write those signs in a name as %40, %3F and %23",
        );
    }
    match (url.scheme(), url.host_str(), url.port()) {
        ("file", Some(_), _) => {
            refused("names a host; write an absolute path after file://, as in file:///backups/app")
        }
        ("s3", None, _) | ("s3", _, Some(_)) => {
            refused("must begin with s3://BUCKET; name another server in AWS_ENDPOINT_URL")
        }
        _ => Ok(url),
    }
}

impl Location {
    /// With `may_create`, a missing directory is made.
    pub fn open(text: &str, may_create: bool) -> Result<Self> {
        let parsed = parse(text)?;
        let url = parsed.as_str().trim_end_matches('/').to_owned();
        let unusable = |error: object_store::Error| Error::Refused(format!("{url}: {}", describe(&error)));
        let Ok(directory) =
            parsed.to_file_path().and_then(|path| if parsed.scheme() == "file" { Ok(path) } else { Err(()) })
        else {
            let prefix = object_store::path::Path::from_url_path(parsed.path())
                .map_err(|error| unusable(error.into()))?;
            let bucket = s3_settings()?
                .with_bucket_name(parsed.host_str().unwrap_or_default())
                .build()
                .map_err(unusable)?;
            return Ok(Self { objects: Arc::new(PrefixStore::new(bucket, prefix)), url, directory: None });
        };
        if may_create {
            std::fs::create_dir_all(&directory)
                .map_err(|error| Error::io(&directory, "make the directory", error))?;
            for parent in directory.ancestors().skip(1) {
                // One that is closed to us is none that we made.
                let _ = std::fs::File::open(parent).and_then(|parent| parent.sync_all());
            }
        } else if !directory.is_dir() {
            return Err(Error::Empty(format!("{url}: no such directory; check the URL")));
        }
        let objects =
            Arc::new(LocalFileSystem::new_with_prefix(&directory).map_err(unusable)?.with_fsync(true));
        Ok(Self { url, objects, directory: Some(directory) })
    }
}

fn s3_settings() -> Result<AmazonS3Builder> {
    let settings = AmazonS3Builder::from_env();
    let is_sendable = |key| {
        settings.get_config_value(&key).is_none_or(|value| value.bytes().all(|byte| byte.is_ascii_graphic()))
    };
    if ![Key::AccessKeyId, Key::Token, Key::Region].into_iter().all(is_sendable) {
        return Err(Error::Refused(
            "AWS_ACCESS_KEY_ID, AWS_SESSION_TOKEN or AWS_REGION holds a space, a line's end or another such character; remove it".into(),
        ));
    }
    if let Some(endpoint) =
        settings.get_config_value(&Key::S3Endpoint).or(settings.get_config_value(&Key::Endpoint))
    {
        let is_plain =
            |url: &Url| url.username().is_empty() && url.password().is_none() && url.query().is_none();
        let url = Url::parse(&endpoint)
            .ok()
            .filter(|url| is_plain(url) && endpoint.bytes().all(|byte| byte.is_ascii_graphic()));
        let allows_http = settings.get_config_value(&Key::Client(ClientConfigKey::AllowHttp));
        let reason = match url.as_ref().map(Url::scheme) {
            Some("https") => None,
            Some("http") if allows_http.is_some_and(|allows| !["false", "0"].contains(&allows.as_str())) => {
                None
            }
            Some("http") => Some("is not encrypted; use https://, or set AWS_ALLOW_HTTP=true"),
            _ => Some("must be like https://HOST:PORT, with no credentials in it"),
        };
        reason.map_or(Ok(()), |reason| Err(Error::Refused(format!("AWS_ENDPOINT_URL {reason}"))))?;
    }
    // We retry by ourselves, so that we can say so.
    Ok(settings.with_retry(RetryConfig { max_retries: 0, ..RetryConfig::default() }))
}

/// The status of the server's answer, if there was one.
pub fn status_of(error: &object_store::Error) -> Option<u16> {
    error.to_string().split_once("status code: ")?.1.get(..3)?.parse().ok()
}

/// One line with no credential. A server's answer may quote the request's, so only its status and its code are kept.
pub fn describe(error: &object_store::Error) -> String {
    let text = error.to_string();
    let code =
        text.split_once("<Code>").and_then(|(_, rest)| rest.split_once("</Code>")).map(|(code, _)| code);
    let mut line = match status_of(error) {
        Some(status) => {
            format!("the server answered {status} {}", code.unwrap_or_default()).trim_end().to_owned()
        }
        None => {
            let causes = std::iter::successors(Some(error as &dyn std::error::Error), |error| error.source());
            let deepest = causes.last().map(ToString::to_string).unwrap_or_default();
            // The address is that of the cloud's metadata service, which the client asks when it has no credentials.
            let hint = if text.contains("169.254.169.254") {
                ", in asking for credentials; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
            } else {
                ""
            };
            format!("{}{hint}", deepest.lines().next().unwrap_or_default())
        }
    };
    for (name, value) in std::env::vars_os() {
        let (name, value) = (name.to_string_lossy(), value.to_string_lossy());
        if name.starts_with("AWS_")
            && SECRET_WORDS.iter().any(|word| name.contains(word))
            && value.len() >= SHORTEST_SECRET
        {
            line = line.replace(&*value, "[hidden]");
        }
    }
    line
}
