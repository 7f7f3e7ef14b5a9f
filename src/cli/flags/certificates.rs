//! Certificates, from files or from wherever secrets are kept.

use anyhow::{Context, Result, anyhow, ensure};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};

use crate::http::credentials::read_once;
use crate::http::template::Template;
use crate::http::tls::{Identity, Tls};
use crate::model::text::excerpt;

#[derive(clap::Args)]
pub struct CertificateFlags {
    /// Authorities, or a server's own certificate, to trust beside the system's; a PEM file, or a ${...} that holds the text
    #[arg(long, value_name = "PEM")]
    ca_cert: Option<String>,
    /// A client certificate, given as --ca-cert is; it may hold its key too
    #[arg(long, value_name = "PEM")]
    pub client_cert: Option<String>,
    /// The client certificate's private key, given as --ca-cert is
    #[arg(long, value_name = "PEM")]
    client_key: Option<String>,
}

impl CertificateFlags {
    pub async fn read(&self) -> Result<Tls> {
        let trusted = match &self.ca_cert {
            Some(given) => certificates("--ca-cert", &pem("--ca-cert", given).await?)?,
            None => Vec::new(),
        };
        Tls::new(trusted, self.identity().await?)
    }

    async fn identity(&self) -> Result<Option<Identity>> {
        let Some(given) = &self.client_cert else {
            return Ok(None);
        };
        let mut text = pem("--client-cert", given).await?;
        let chain = certificates("--client-cert", &text)?;
        if let Some(given) = &self.client_key {
            text = pem("--client-key", given).await?;
        }
        let key = PrivateKeyDer::from_pem_slice(&text).ok();
        let key = key.context(
            "--client-cert has no private key\nhint: give --client-key, as PEM with no password",
        )?;
        Ok(Some(Identity { chain, key }))
    }
}

async fn pem(flag: &'static str, given: &str) -> Result<Vec<u8>> {
    // The error for a path would quote it, and this may be a key.
    ensure!(
        !given.contains("-----BEGIN"),
        "{flag} takes a file, and not the text itself\nhint: put the text in a variable, and give '${{NAME}}'"
    );
    if !given.contains("${") {
        return std::fs::read(given)
            .with_context(|| format!("{flag}: cannot read `{}`", excerpt(given, 200)));
    }
    let template: Template = given.parse().map_err(|cause| anyhow!("{flag}: {cause}"))?;
    ensure!(
        !template.names_tenant(),
        "{flag} is the same for every tenant\nhint: leave {{tenant}} out"
    );
    Ok(read_once(&template).await.context(flag)?.into())
}

fn certificates(flag: &str, pem: &[u8]) -> Result<Vec<CertificateDer<'static>>> {
    let found: Vec<_> = CertificateDer::pem_slice_iter(pem).flatten().collect();
    ensure!(
        !found.is_empty(),
        "{flag} holds no certificate\nhint: give it as PEM"
    );
    Ok(found)
}
