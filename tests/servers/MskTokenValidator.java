import static java.nio.charset.StandardCharsets.UTF_8;

import java.net.URI;
import java.nio.file.*;
import java.security.MessageDigest;
import java.time.*;
import java.time.format.DateTimeFormatter;
import java.util.*;
import java.util.stream.Collectors;
import javax.crypto.Mac;
import javax.crypto.spec.SecretKeySpec;
import javax.security.auth.callback.Callback;
import javax.security.auth.login.AppConfigurationEntry;
import org.apache.kafka.common.security.auth.AuthenticateCallbackHandler;
import org.apache.kafka.common.security.oauthbearer.*;

/** Accepts a token that is a presigned URL for kafka-cluster:Connect, if its signature and its time are right. */
public class MskTokenValidator implements AuthenticateCallbackHandler {
    record Token(String value, Set<String> scope, long lifetimeMs, String principalName, Long startTimeMs)
            implements OAuthBearerToken {}

    private Map<String, ?> options;

    public void configure(Map<String, ?> configs, String mechanism, List<AppConfigurationEntry> entries) {
        options = entries.get(0).getOptions();
    }

    public void close() {}

    public void handle(Callback[] callbacks) {
        for (Callback callback : callbacks) {
            if (callback instanceof OAuthBearerValidatorCallback validation) {
                try {
                    validation.token(validate(validation.tokenValue()));
                } catch (Exception error) {
                    validation.error("invalid_token", null, null);
                }
            }
        }
    }

    private Token validate(String token) throws Exception {
        URI url = new URI(new String(Base64.getUrlDecoder().decode(token), UTF_8));
        Map<String, String> query = new TreeMap<>();
        for (String pair : url.getRawQuery().split("&")) {
            query.put(pair.split("=")[0], pair.split("=")[1]);
        }
        query.remove("User-Agent"); // It is added after the signing.
        String signature = query.remove("X-Amz-Signature"), date = query.get("X-Amz-Date");
        long startMs = LocalDateTime.parse(date, DateTimeFormatter.ofPattern("yyyyMMdd'T'HHmmss'Z'"))
                .toInstant(ZoneOffset.UTC).toEpochMilli();
        long endMs = startMs + 1000 * Long.parseLong(query.get("X-Amz-Expires"));
        if (!query.get("Action").equals("kafka-cluster%3AConnect")
                || !signature.equals(sign(url.getHost(), query, date))
                || endMs <= System.currentTimeMillis()) {
            throw new IllegalArgumentException();
        }
        String accessKey = query.get("X-Amz-Credential").split("%2F")[0];
        Path accepted = Path.of((String) options.get("accepted"));
        Files.writeString(accepted, accessKey + " " + startMs + "\n", StandardOpenOption.APPEND);
        return new Token(token, Set.of(), endMs, accessKey, startMs);
    }

    /** AWS's Signature Version 4. */
    private String sign(String host, Map<String, String> query, String date) throws Exception {
        String sorted = query.entrySet().stream().map(Object::toString).collect(Collectors.joining("&"));
        String request = String.join("\n", "GET", "/", sorted, "host:" + host, "", "host", sha256(""));
        String scope = date.substring(0, 8) + "/" + options.get("region") + "/kafka-cluster/aws4_request";
        byte[] key = ("AWS4" + options.get("secret")).getBytes(UTF_8);
        for (String part : scope.split("/")) {
            key = hmac(key, part);
        }
        return HexFormat.of().formatHex(hmac(key, String.join("\n", "AWS4-HMAC-SHA256", date, scope, sha256(request))));
    }

    private static String sha256(String text) throws Exception {
        return HexFormat.of().formatHex(MessageDigest.getInstance("SHA-256").digest(text.getBytes(UTF_8)));
    }

    private static byte[] hmac(byte[] key, String text) throws Exception {
        Mac mac = Mac.getInstance("HmacSHA256");
        mac.init(new SecretKeySpec(key, "HmacSHA256"));
        return mac.doFinal(text.getBytes(UTF_8));
    }
}
