import javax.security.sasl.AuthenticationException;
import org.apache.hive.service.auth.PasswdAuthenticationProvider;

/** Stands in for an LDAP directory. A client cannot tell the two apart. */
public class FixedPassword implements PasswdAuthenticationProvider {
    public void Authenticate(String user, String password) throws AuthenticationException {
        if (!password.equals("planted-hive-password")) {
            throw new AuthenticationException("Wrong password");
        }
    }
}
